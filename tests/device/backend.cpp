// The part of the simulated accelerator that torch's Python backend API cannot give: an allocator
// and a second device. It includes few headers, and so builds in seconds. See simulator.py.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <cstring>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr auto kSimulated = c10::DeviceType::PrivateUse1;
thread_local DeviceIndex selected = 0;

// New memory reads as NaN in every floating-point dtype.
struct PoisoningAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = bytes ? std::memset(std::malloc(bytes), 0xff, bytes) : nullptr;
    return {memory, memory, &std::free, Device(kSimulated, selected)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

// Every operation has finished when it returns, so streams and events have nothing to do.
struct TwoDevices final : c10::impl::NoOpDeviceGuardImpl<kSimulated> {
  DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kSimulated, selected}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    selected = device.has_index() ? device.index() : selected;
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

PoisoningAllocator allocator;

c10::DataPtr allocate_on(DeviceIndex index, size_t bytes) {
  std::swap(selected, index);
  c10::DataPtr memory = allocator.allocate(bytes);
  std::swap(selected, index);
  return memory;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    c10::DataPtr memory = allocate_on(storage.device().index(), bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes())) {
      std::memcpy(memory.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(memory));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

extern "C" {

void install() {
  c10::SetAllocator(kSimulated, &allocator);
  c10::impl::DeviceGuardImplRegistrar(kSimulated, new TwoDevices);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

int selected_device() { return selected; }

void select_device(int index) { selected = index; }

// Turns a new CPU tensor into one on a device, with its values or with new memory.
void move_to_device(c10::TensorImpl* tensor, int index, bool with_values) {
  const size_t bytes = tensor->storage().nbytes();
  c10::DataPtr memory = allocate_on(index, bytes);
  if (with_values && bytes) {
    std::memcpy(memory.get(), tensor->storage().data(), bytes);
  }
  tensor->set_storage_keep_dtype({{}, bytes, std::move(memory), &allocator, /*resizable=*/true});
  tensor->_change_backend_component_keys(Device(kSimulated, index));
}

// Points a CPU tensor at the memory of one on a device, which must outlive it.
void point_at(c10::TensorImpl* window, c10::TensorImpl* tensor, bool writes) {
  const c10::Storage& storage = tensor->storage();
  void* memory = writes ? storage.mutable_data() : const_cast<void*>(storage.data());
  window->set_storage_keep_dtype({{}, storage.nbytes(), c10::DataPtr(memory, c10::kCPU)});
  window->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
}
}

import gc

# With the default, a fifth of the time of importing a framework goes to searching for garbage.
gc.set_threshold(100_000)

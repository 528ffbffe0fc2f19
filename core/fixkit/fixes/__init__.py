"""The built-in fixes. Each is an ordinary plugin, and none imports another."""

"""What the fixes share. It imports only torch and the standard library."""

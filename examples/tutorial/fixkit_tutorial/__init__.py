"""The fix and the adapter that docs/plugins.md builds."""

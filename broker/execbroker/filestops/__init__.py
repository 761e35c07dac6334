"""The keeper's stops at file changes: who hears of them, and how protected files change."""

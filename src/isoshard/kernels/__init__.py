"""One-device compute. Nothing here knows a rank."""

"""Files to documents to steps. Nothing here knows a rank."""

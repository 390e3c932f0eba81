"""Every kind of call against its peers."""

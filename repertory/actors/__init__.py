"""The router, the devices and the links to other processes."""

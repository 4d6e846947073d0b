"""The ways in: line protocol, socket, stdio and HTTP."""

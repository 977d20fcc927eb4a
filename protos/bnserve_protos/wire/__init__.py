"""Turning arrays, values and errors into messages and back. Nothing here touches a socket."""

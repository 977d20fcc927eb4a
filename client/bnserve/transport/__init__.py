"""Getting calls to a server and their answers back, through restarts."""

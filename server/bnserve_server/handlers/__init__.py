"""What each call does, free of any transport.

A handler takes the services, the call's context, its request and an empty response. It returns once
the call has its place in the order of writes, with a `Later` if it must still wait for a commit.
"""

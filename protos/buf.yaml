version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The folder names the Python package of the stubs, and `bnserve` is the client's.
    - PACKAGE_DIRECTORY_MATCH

from bnserve_server.cli import main

main()

from eke.cli.main import main

main()

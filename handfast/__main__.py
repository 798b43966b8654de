from handfast.cli.main import main

main()

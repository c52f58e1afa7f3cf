from fleet.cli.commands import main

main()

from tokenmill.cli.commands import main

main()

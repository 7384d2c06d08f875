from autoplan.cli.main import main

main()

from colibrid.cli.main import main

main()

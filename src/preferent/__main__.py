from preferent.cli import main

main()

from isoshard.cli.app import main

main()

from dfm.cli import main

main()

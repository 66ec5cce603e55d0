from ipusim.cli import main

main()

from jaxfid.cli import main

main()

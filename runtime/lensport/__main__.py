from lensport.cli import main

main()

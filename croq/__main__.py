from croq.cli import main

main()

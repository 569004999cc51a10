from eventcap.launch.cli import main

main()

from trialog._cli import main

main()

from parsp_mm.cli.commands import main

main()

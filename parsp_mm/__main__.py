from parsp_mm.cli import main

main()

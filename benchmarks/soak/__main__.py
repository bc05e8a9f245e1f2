from benchmarks.soak.driver import main

main()

from distops.mpi4py.run import main

if __name__ == "__main__":
    main()

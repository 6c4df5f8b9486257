from jaxfid.bench.accelerator.supervisor import main

if __name__ == "__main__":
    main()

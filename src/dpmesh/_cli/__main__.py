"""The entry point by which the supervisor runs dpctl, in the same Python as itself."""

from dpmesh._cli.main import main

if __name__ == "__main__":
    main()

"""How the supervisor runs dpctl in the same Python as itself."""

from dpmesh.client._dpctl.main import main

if __name__ == "__main__":
    main()

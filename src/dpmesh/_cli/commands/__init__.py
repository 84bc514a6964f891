"""Each module here carries out some of dpctl's commands."""

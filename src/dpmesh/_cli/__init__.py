"""The dpctl command. Each command imports only what it needs, when it runs."""

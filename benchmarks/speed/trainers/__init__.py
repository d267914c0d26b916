"""The programs that Evenstep is compared with. Each imports only what it needs."""

# Online when logged in, and otherwise offline. Never a prompt.
mode: auto

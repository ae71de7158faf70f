"""What servers get from the machine that they run on."""

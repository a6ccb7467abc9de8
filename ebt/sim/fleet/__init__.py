"""The `fleet` scenario: devices that come and go, relays, and a headquarters."""

"""What the tests share: references, servers and made-up models."""

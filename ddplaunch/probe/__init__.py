"""The probe: all that runs inside a rank. It binds the clock's functions at import, since a script may mock them."""

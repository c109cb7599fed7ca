"""What Callboard's actors say and store: messages, events, plans and run state. No I/O happens here."""

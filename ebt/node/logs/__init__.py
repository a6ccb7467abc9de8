"""What named logs have beyond main feeds: readers, receipts, retention and attachments."""

"""What a user holds: `Model`, `Translator` and `Classifier`, and the files that they write. No torch."""

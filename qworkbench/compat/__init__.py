"""Other tools' words, translated into ours."""

"""What the formats share: saving and loading safely, and finding out where a checkpoint runs."""

"""Objects that sample answers: Disco, the baselines and other people's models. They wrap one another."""

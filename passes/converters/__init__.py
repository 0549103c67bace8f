"""Rules and passes that build what a converter lacks from the few ops that it has."""

"""The shared gateway: a Hub service that alone holds the engine's credentials and the administrator's secrets."""

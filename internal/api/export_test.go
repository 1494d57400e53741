package api

import "time"

// SetReconnect shortens the wait for a daemon that went away.
func (c *Client) SetReconnect(d time.Duration) { c.reconnect = d }

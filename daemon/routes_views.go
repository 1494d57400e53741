package daemon

import (
	"context"

	"stagefs/internal/api"
	"stagefs/internal/catalog"
)

// viewRoutes only report.
func (d *daemon) viewRoutes() routeTable {
	return routeTable{
		api.RouteInfo:     plain(d, light, func(context.Context, catalog.Caller, api.Empty) (api.Info, error) { return d.info(), nil }),
		api.RoutePool:     plain(d, light, d.servePoolStatus),
		api.RouteStatus:   plain(d, heavy, d.catalog.Status),
		api.RouteImages:   plain(d, heavy, d.catalog.Images),
		api.RouteLeases:   plain(d, heavy, d.catalog.ListLeases),
		api.RouteActivity: plain(d, reporting, d.activity),
		api.RouteList:     plain(d, listing, d.catalog.List),
		api.RouteResolve:  plain(d, heavy, d.catalog.Resolve),
	}
}

// activity takes no turn behind its user's costly requests, since it is most wanted when those hang.
func (d *daemon) activity(ctx context.Context, caller catalog.Caller, _ api.Empty) (api.Activity, error) {
	info := d.info()
	activity, err := d.catalog.Activity(ctx, caller)
	activity.Daemon = info
	return activity, err
}

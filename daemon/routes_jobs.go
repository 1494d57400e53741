package daemon

import "stagefs/internal/api"

// jobRoutes get a job its data, let go of it, and report on that.
func (d *daemon) jobRoutes() routeTable {
	return routeTable{
		api.RouteStage:   streaming(d, waiting, d.catalog.Stage),
		api.RoutePaths:   d.storeList,
		api.RouteRelease: plain(d, light, d.catalog.Release),
		api.RouteJob:     plain(d, reporting, d.catalog.Job), // it must answer while its user's other requests hang
		api.RouteAttach:  plain(d, light, d.catalog.Attach),
	}
}
